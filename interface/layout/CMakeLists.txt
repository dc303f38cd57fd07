reshard_layer(layout
  SOURCES builder.cpp dtensor.cpp dtype.cpp element_at.cpp geometry.cpp join.cpp json.cpp layout.cpp tensor_index.cpp
  PUBLIC reshard_support)
