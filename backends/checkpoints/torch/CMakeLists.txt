reshard_layer(torch
  SOURCES archive.cpp dcp.cpp pickle.cpp pickle_parser.cpp state_dict.cpp zip.cpp
  PUBLIC reshard_checkpoint_common)
