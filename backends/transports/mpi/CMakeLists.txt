reshard_layer(mpi SOURCES mpi_group.cpp request.cpp PUBLIC reshard_interface MPI::MPI_CXX)
set_target_properties(reshard_mpi PROPERTIES EXPORT_NAME mpi)
add_library(reshard::mpi ALIAS reshard_mpi)
