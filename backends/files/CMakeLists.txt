reshard_layer(files
  SOURCES
    catalogue.cpp checkpoint.cpp contents.cpp formats.cpp hub_names.cpp hub_reader.cpp lora_adapter.cpp lora_settings.cpp
    run_folder.cpp safetensors_reader.cpp selection.cpp tied_head.cpp
    megatron/dist_reader.cpp megatron/parameters.cpp megatron/rank_reader.cpp megatron/settings.cpp
    torch/archive.cpp torch/dcp.cpp torch/dcp_reader.cpp torch/dcp_safetensors.cpp torch/fsdp_reader.cpp
    torch/pickle.cpp torch/pickle_parser.cpp torch/state_dict.cpp torch/zip.cpp
  PUBLIC reshard_models
  PRIVATE reshard_engines reshard_fsdp reshard_megatron)

# Writing, and reading back what was written.
target_sources(reshard_files PRIVATE
  companions.cpp engine_shards.cpp file_sink.cpp naming.cpp output_config.cpp output_folder.cpp
  safetensors_writer.cpp)
