"""Made-up recordings of any size, for tests and benchmarks."""

from pathlib import Path

import numpy as np

from policy_broker.recording.chunks import pack_record, pack_track
from policy_broker.recording.writer import Files
from policy_broker_client.recordings.format import Kind

BEHAVIOR = "Synthetic"


def write_synthetic_recording(folder, steps, episode_length=1000, *, players=32, agents=12, sensor=(8,), seed=0):
    """Writes exactly `steps` transitions of BEHAVIOR, shaped like 3DBall, with the recorder's own file writer.

    Episodes last from half to one and a half times `episode_length`. Returns how many there are.
    """
    random = np.random.default_rng(seed)
    files, kind = Files(Path(folder)), Kind(BEHAVIOR, (sensor,), (False,), 2, ())
    # The actions that each agent has left in its episode. At 0 the episode ends, and at -1 there is none.
    left = np.full((players, agents), -1).tolist()
    chunks, episodes, step = [], 0, 0
    while steps or max(map(max, left)) >= 0:
        for player, remaining in enumerate(left):
            records, live = [], 0
            for agent, reward in enumerate(random.random(agents).tolist()):
                if remaining[agent] == 0:
                    records.append(pack_record(agent, reward, 0, 0, True, reward < 0.5))
                    remaining[agent] = -1
                if remaining[agent] < 0 and steps:
                    remaining[agent] = min(steps, max(1, round(episode_length * (0.5 + random.random()))))
                    steps -= remaining[agent]
                    episodes += 1
                if remaining[agent] > 0:
                    records.append(pack_record(agent, reward, 0, 0, False, False))
                    remaining[agent] -= 1
                    live += 1
            if records:
                chunks.append(_chunk(random, sensor, player, step, records, live))
        step += 1
        if len(chunks) * agents * np.prod(sensor) >= 2**18:
            files.append(kind, chunks, [])
            chunks = []
    files.append(kind, chunks, list(range(players)))
    return episodes


def _chunk(random, sensor, player, step, records, live):
    observed = random.random((len(records), *sensor), np.float32).tobytes()
    sensors = (observed, ()) if len(sensor) == 1 else (b"", [observed])
    actions = ["Synthetic@00000000"] * live, random.random((live, 2), np.float32).tobytes(), b"", ()
    return pack_track(player, player, 0), step, step * 20_000_000, b"".join(records), b"", b"", *sensors, *actions
