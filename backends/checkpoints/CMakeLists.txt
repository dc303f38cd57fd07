add_subdirectory(common)
add_subdirectory(safetensors)
add_subdirectory(torch)
add_subdirectory(peft)
add_subdirectory(output)

reshard_layer(checkpoints
  SOURCES checkpoint.cpp formats.cpp hub_reader.cpp other_weights.cpp run_folder.cpp
          name_selection.cpp selection.cpp stored_names.cpp compare/comparison.cpp compare/stored_tensor.cpp
  PUBLIC reshard_checkpoint_common reshard_safetensors
  PRIVATE reshard_fsdp reshard_megatron reshard_peft reshard_torch $<BUILD_INTERFACE:Eigen3::Eigen>)
