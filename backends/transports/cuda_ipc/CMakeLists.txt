reshard_layer(cuda_ipc SOURCES factory.cpp ipc_transport.cpp ring.cpp PUBLIC reshard_cuda reshard_shm)
