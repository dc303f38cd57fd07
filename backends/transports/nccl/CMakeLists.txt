reshard_layer(nccl
  SOURCES communicator.cpp nccl_transport.cpp
  PUBLIC reshard_cuda_ipc reshard_host_bounce
  PRIVATE ${CMAKE_DL_LIBS})
