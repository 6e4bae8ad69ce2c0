"""Runs in the environment of the real mlagents_envs: decodes a file of records, as the trainer would, into an .npz."""

import sys
from pathlib import Path

import numpy as np
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.unity_rl_output_pb2 import UnityRLOutputProto
from mlagents_envs.rpc_utils import behavior_spec_from_proto, steps_from_proto

source, target = map(Path, sys.argv[1:])
arrays = {}
for name, listed in UnityRLOutputProto.FromString(source.read_bytes()).agentInfos.items():
    spec = behavior_spec_from_proto(BrainParametersProto(vector_action_size_deprecated=[1]), listed.value[0])
    deciding, _ = steps_from_proto(listed.value, spec)
    arrays.update({f"{name}/{index}": values for index, values in enumerate(deciding.obs)})
np.savez(target, **arrays)
