add_subdirectory(shm)
add_subdirectory(tcp)
add_subdirectory(cuda_ipc)
add_subdirectory(host_bounce)
add_subdirectory(nccl)
add_subdirectory(delta)
if(MPI_CXX_FOUND)
  add_subdirectory(mpi)
endif()

# Those that link this see no transport by name.
reshard_layer(transports
  SOURCES choices.cpp transport_list.cpp transport_set.cpp
  PUBLIC reshard_collective reshard_plan
  PRIVATE reshard_cuda_ipc reshard_delta reshard_host_bounce reshard_nccl reshard_shm)
