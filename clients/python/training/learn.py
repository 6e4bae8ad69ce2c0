"""`mlagents-learn`, for the trainer's own environment. The changes below leave its wire and its training alone."""

import functools
import os

import grpc
from mlagents.torch_utils import torch
from mlagents.trainers import learn
from mlagents_envs.environment import UnityEnvironment

PORT = int(os.environ["TRAINER_PORT"])
create_server = grpc.server


def create_loopback_server(*args, **kwargs):
    server = create_server(*args, **kwargs)
    listen = server.add_insecure_port
    server.add_insecure_port = lambda _: listen(f"127.0.0.1:{PORT}")
    return server


# Waiting for an Editor, it would take port 5004, where a broker may be, on every interface.
UnityEnvironment.DEFAULT_EDITOR_PORT = PORT
grpc.server = create_loopback_server
# Its export code predates the exporter that Torch now defaults to.
torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
# The networks are too small to gain from more.
torch.set_num_threads(1)

if __name__ == "__main__":
    learn.main()
