reshard_layer(connect
  SOURCES assembly.cpp bootstrap.cpp cores.cpp data_plane.cpp gpu_map.cpp gpu_plane.cpp shared_memory.cpp
  PUBLIC reshard_update reshard_cuda_ipc reshard_delta reshard_host_bounce reshard_nccl reshard_shm)
