"""What a player has received on its side channels."""

from random import Random

from policy_broker_client.player.link import BadReply
from policy_broker_client.wire import side_channels as wire


class SideChannelManager:
    def __init__(self) -> None:
        self.engine_settings: dict[wire.EngineSetting, tuple[float, ...]] = {}
        self.environment_parameters: dict[str, float | wire.SeededSampler] = {}
        self._generators: dict[str, Random] = {}
        # Unity logs and drops a frame for an unknown channel, or one that its channel cannot read.
        self.dropped_frames = 0

    def read_parameter(self, name: str, default: float) -> float:
        """As in Unity, a sampler draws at every read. The distribution is Unity's, and the sequence is not."""
        value = self.environment_parameters.get(name, default)
        if not isinstance(value, wire.SeededSampler):
            return value
        generator = self._generators.setdefault(name, Random(value.seed))
        if value.kind is wire.SamplerType.GAUSSIAN:
            return generator.gauss(*value.numbers)
        ranges = list(zip(value.numbers[::2], value.numbers[1::2], strict=False))
        widths = [high - low for low, high in ranges]
        return generator.uniform(*(generator.choices(ranges, widths) if sum(widths) > 0 else ranges)[0])

    def receive(self, data: bytes) -> None:
        try:
            frames = list(wire.read_frames(data))
        except wire.MalformedFrameError as error:
            raise BadReply(f"Unity would throw on the reply's side channels: {error}") from error
        for channel, payload in frames:
            try:
                self._deliver(channel, payload)
            except ValueError:
                self.dropped_frames += 1

    def _deliver(self, channel: bytes, payload: bytes) -> None:
        if channel == wire.ENGINE_CONFIGURATION:
            setting, values = wire.read_engine_setting(payload)
            self.engine_settings[setting] = values
        elif channel == wire.ENVIRONMENT_PARAMETERS:
            name, value = wire.read_parameter(payload)
            self.environment_parameters[name] = value
            self._generators.pop(name, None)
        else:
            self.dropped_frames += 1
