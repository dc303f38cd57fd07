reshard_layer(api
  SOURCES assembly.cpp base_model.cpp checkpoint.cpp connection.cpp convert.cpp cores.cpp data_plane.cpp
          exchanges.cpp gpu_map.cpp gpu_plane.cpp layout_spec.cpp load.cpp memory.cpp neighbours.cpp output.cpp patch.cpp
          rendezvous.cpp staged.cpp stored_digest.cpp stored_model.cpp
          inspect.cpp verify/comparison.cpp verify/tensor_index.cpp verify/tile.cpp verify/values.cpp verify/verify.cpp
  PUBLIC reshard_interface reshard_resharder reshard_transforms reshard_cuda
         reshard_engines reshard_files reshard_fsdp reshard_megatron reshard_shm
  PRIVATE $<BUILD_INTERFACE:Eigen3::Eigen>)
set_target_properties(reshard_api PROPERTIES EXPORT_NAME reshard)
add_library(reshard::reshard ALIAS reshard_api)
