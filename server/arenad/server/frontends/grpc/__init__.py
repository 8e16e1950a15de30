"""The arenad.v1 service, on gRPC."""
