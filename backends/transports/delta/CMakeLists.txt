reshard_layer(delta SOURCES delta_code.cpp delta_transport.cpp running_digest.cpp PUBLIC reshard_cpu)
