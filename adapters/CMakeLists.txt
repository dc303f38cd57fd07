find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(python NB_SUPPRESS_WARNINGS
  bindings/carrier.cpp bindings/interpreter.cpp bindings/layout.cpp bindings/memory.cpp bindings/module.cpp
  bindings/session.cpp)
target_compile_options(nanobind-static PRIVATE -w)
target_compile_definitions(python PRIVATE RESHARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(python PRIVATE reshard::reshard reshard_sockets)
set_target_properties(python PROPERTIES OUTPUT_NAME _core)

if(NOT SKBUILD)
  # Beside its sources, so that PYTHONPATH=adapters is all that the tests need.
  set_target_properties(python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/reshard)
endif()
