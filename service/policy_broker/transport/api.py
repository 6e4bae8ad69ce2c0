"""The broker's own API (protos/policy_broker/v1): Act, ListBehaviors and ReportTraining."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message

from policy_broker.broker import Broker
from policy_broker.errors import MalformedRequestError
from policy_broker.inference.batch import Decisions, Fault
from policy_broker.repository.loaded import LoadedModel
from policy_broker.transport.guard import Guard
from policy_broker_client import tensor_names as names
from policy_broker_client.spec import Shape
from policy_broker_client.stubs.policy_broker.v1 import broker_pb2 as api
from policy_broker_client.wire.field_count import count_fields
from policy_broker_client.wire.limits import (
    MAX_AGENTS_PER_STEP,
    MAX_BEHAVIOR_NAME_LENGTH,
    MAX_SENSORS_PER_AGENT,
    enforce,
)
from policy_broker_client.wire.tensors import Array, TensorError, pack_tensors, unpack_tensors

API_SERVICE = api.DESCRIPTOR.services_by_name["PolicyBroker"].full_name
# The sensors, masks and memory.
MAX_TENSORS = MAX_SENSORS_PER_AGENT + 2
MAX_REPORTED_BEHAVIORS = 256
_SOURCE = "trainer"

Request = TypeVar("Request", bound=Message)


class _UnusableOutputError(Exception):
    """The request was sound and the model failed it."""


def add_api(server: grpc.Server, broker: Broker, guard: Guard) -> None:
    def handler(kind: type[Request], answer: Callable[[Broker, Request], Message]) -> Any:
        return grpc.unary_unary_rpc_method_handler(partial(_serve, guard, kind, partial(answer, broker)))

    handlers = {
        "Act": handler(api.ActRequest, _act),
        "ListBehaviors": handler(api.ListBehaviorsRequest, _list_behaviors),
        "ReportTraining": handler(api.ReportTrainingRequest, _report_training),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(API_SERVICE, handlers)])


def _serve(
    guard: Guard, kind: type[Request], answer: Callable[[Request], Message], data: bytes, context: grpc.ServicerContext
) -> bytes:
    """Parses here and not in gRPC, which would do so before the token is checked and call a failure INTERNAL."""
    guard(context)
    try:
        count_fields(data, kind)
        return answer(kind.FromString(data)).SerializeToString()
    except DecodeError:
        guard.refuse(context, MalformedRequestError(f"the request is not a {kind.DESCRIPTOR.full_name}"))
    except TensorError as error:
        guard.refuse(context, MalformedRequestError(str(error)))
    except _UnusableOutputError as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
    except Exception as error:
        guard.refuse(context, error)


def _act(broker: Broker, request: api.ActRequest) -> api.ActResponse:
    behavior, extras = request.behavior, request.further_outputs
    _check_behavior_name("behavior", behavior)
    enforce("inputs", len(request.inputs), MAX_TENSORS)
    enforce("further outputs", len(extras), MAX_TENSORS)
    inputs = unpack_tensors(request.inputs)
    for name, array in inputs.items():
        _check_input(name, array)
    deterministic = request.deterministic if request.HasField("deterministic") else None
    model, decisions = broker.act(behavior, inputs, extras=frozenset(extras), deterministic=deterministic)
    if decisions.faults is not None and decisions.faults.any():
        row = int(np.flatnonzero(decisions.faults)[0])
        raise _explain_fault(Fault(decisions.faults[row]), decisions.explain(row), row, inputs, model)
    response = api.ActResponse(model=model)
    pack_tensors(_outputs(decisions), response.outputs)
    return response


def _check_behavior_name(field: str, name: str) -> None:
    if not 0 < len(name) <= MAX_BEHAVIOR_NAME_LENGTH:
        raise MalformedRequestError(f"{field} must be a name of 1 to {MAX_BEHAVIOR_NAME_LENGTH} characters")


def _check_input(name: str, array: Array) -> None:
    if not array.ndim or not len(array):
        raise MalformedRequestError(f"{name!r} has the shape {list(array.shape)}; it needs one row for each agent")
    enforce(f"rows of {name!r}", len(array), MAX_AGENTS_PER_STEP)
    if array.ndim == 4 and array.dtype == np.uint8:
        raise MalformedRequestError(f"{name!r} is a uint8 image; send floats, and pixels divided by 255 as Unity does")
    if name == names.ACTION_MASKS and array.dtype != np.bool_ and not ((array == 0) | (array == 1)).all():
        raise MalformedRequestError(f"{name!r} may hold only 1, which allows an action, and 0")


def _explain_fault(fault: Fault, cause: str, row: int, inputs: Mapping[str, Array], model: str) -> Exception:
    if fault is Fault.ALL_MASKED:
        return MalformedRequestError(f"{names.ACTION_MASKS!r} allows no action on a branch in row {row}; 1 allows")
    for name, array in inputs.items():
        if not (np.abs(array[row].astype(np.float64)) <= np.finfo(np.float32).max).all():
            return MalformedRequestError(f"{name!r} has NaN, infinity or a number too large for float32 in row {row}")
    return _UnusableOutputError(f"{model} has no action for row {row}: {cause}")


def _outputs(decisions: Decisions) -> dict[str, Array]:
    outputs = dict(decisions.extras)
    if decisions.continuous.size:
        outputs[names.CONTINUOUS_ACTIONS] = decisions.continuous
    if decisions.discrete.size:
        outputs[names.DISCRETE_ACTIONS] = decisions.discrete
    if decisions.memory is not None:
        outputs[names.RECURRENT_OUT] = decisions.memory
    return outputs


def _list_behaviors(broker: Broker, request: api.ListBehaviorsRequest) -> api.ListBehaviorsResponse:
    behaviors: Mapping[str, Sequence[LoadedModel]]
    if request.HasField("behavior"):
        _check_behavior_name("behavior", request.behavior)
        behaviors = {request.behavior: [broker.acting_model(request.behavior)]}
    else:
        behaviors = broker.behaviors()
    return api.ListBehaviorsResponse(
        behaviors=[api.Behavior(name=name, models=map(_describe, models)) for name, models in sorted(behaviors.items())]
    )


def _describe(loaded: LoadedModel) -> api.Model:
    facts = loaded.model.facts
    return api.Model(
        name=loaded.name,
        observations=_tensor_specs(facts.observations),
        continuous_actions=facts.actions.continuous,
        discrete_branches=facts.actions.branches,
        memory_size=facts.memory_size,
        further_outputs=_tensor_specs(facts.extras),
    )


def _tensor_specs(shapes: Mapping[str, Shape]) -> list[api.TensorSpec]:
    return [api.TensorSpec(name=name, shape=shape) for name, shape in shapes.items()]


def _report_training(broker: Broker, request: api.ReportTrainingRequest) -> api.ReportTrainingResponse:
    if not (request.HasField("environment") or request.behaviors):
        raise MalformedRequestError("the report holds no event; set environment or behaviors")
    enforce("behaviors in one report", len(request.behaviors), MAX_REPORTED_BEHAVIORS)
    for index, event in enumerate(request.behaviors):
        _check_behavior_name(f"behaviors[{index}].behavior_name", event.behavior_name)
    if request.HasField("environment"):
        broker.analytics.environment_initialized(request.environment, _SOURCE)
    for event in request.behaviors:
        broker.analytics.behavior_initialized(event, _SOURCE)
    return api.ReportTrainingResponse()
