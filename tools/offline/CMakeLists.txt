reshard_layer(offline
  SOURCES base_model.cpp convert.cpp inspect.cpp load.cpp output.cpp stored_digest.cpp verify/comparison.cpp
          verify/stored_box.cpp verify/stored_index.cpp verify/values.cpp verify/verify.cpp
  PUBLIC reshard_api
  PRIVATE $<BUILD_INTERFACE:Eigen3::Eigen>)
