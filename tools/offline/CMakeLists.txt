reshard_layer(offline
  SOURCES base_model.cpp convert.cpp inspect.cpp output.cpp verify.cpp
  PUBLIC reshard_api)
