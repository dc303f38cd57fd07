reshard_layer(layout
  SOURCES builder.cpp dtensor.cpp dtype.cpp geometry.cpp join.cpp json.cpp layout.cpp tensor_index.cpp
  PUBLIC reshard_support)
