"""The gRPC port: the only server code that knows grpc."""
