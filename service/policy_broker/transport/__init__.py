"""The gRPC and HTTP edges: the only server code that knows grpc."""
