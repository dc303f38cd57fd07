reshard_layer(nccl
  SOURCES communicator.cpp factory.cpp members.cpp nccl_transport.cpp
  PUBLIC reshard_cuda_ipc  # A proxy hands buckets on by CUDA IPC.
  PRIVATE ${CMAKE_DL_LIBS})
