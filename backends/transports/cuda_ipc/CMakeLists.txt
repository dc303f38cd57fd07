reshard_layer(cuda_ipc SOURCES ipc_lease.cpp ipc_transport.cpp ring.cpp PUBLIC reshard_cuda)
