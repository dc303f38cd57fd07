reshard_layer(offline
  SOURCES base_model.cpp convert.cpp inspect.cpp output.cpp stored_digest.cpp verify.cpp
  PUBLIC reshard_api)
