reshard_layer(transforms
  SOURCES block_maxima.cpp derived_layout.cpp exchange.cpp matrix_transform.cpp transform_plan.cpp
  PUBLIC reshard_plan)
