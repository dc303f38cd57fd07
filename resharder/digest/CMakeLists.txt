reshard_layer(digest
  SOURCES audit.cpp frozen_check.cpp replica_check.cpp scan.cpp verifier.cpp
  PUBLIC reshard_collective reshard_plan)
