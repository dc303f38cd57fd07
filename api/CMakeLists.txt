add_subdirectory(connect)

reshard_layer(api
  SOURCES connection.cpp layout_spec.cpp memory.cpp stored_model.cpp
          staging/shard_swap.cpp staging/sparse_delta.cpp staging/staged.cpp
  PUBLIC reshard_connect reshard_transports reshard_transforms reshard_cpu reshard_cuda reshard_checkpoints
         reshard_checkpoint_output reshard_engines reshard_fsdp reshard_megatron)
set_target_properties(reshard_api PROPERTIES EXPORT_NAME reshard)
add_library(reshard::reshard ALIAS reshard_api)
