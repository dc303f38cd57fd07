reshard_layer(layout
  SOURCES builder.cpp dtensor.cpp dtype.cpp geometry.cpp interleave.cpp join.cpp json.cpp layout.cpp tensor_index.cpp
    view.cpp view_parts.cpp
  PUBLIC reshard_support)
