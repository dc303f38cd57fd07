reshard_layer(files
  SOURCES checkpoint.cpp contents.cpp hub_names.cpp safetensors_reader.cpp
  PUBLIC reshard_models
  PRIVATE reshard_engines reshard_fsdp reshard_megatron)

# Writing, and reading back what was written.
target_sources(reshard_files PRIVATE
  companions.cpp engine_shards.cpp file_sink.cpp output_folder.cpp safetensors_writer.cpp)
