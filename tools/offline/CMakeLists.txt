reshard_layer(offline
  SOURCES base_model.cpp convert.cpp inspect.cpp output.cpp trained_files.cpp trained_settings.cpp verify.cpp
  PUBLIC reshard_api)
