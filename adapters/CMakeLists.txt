find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(python NOMINSIZE NB_SUPPRESS_WARNINGS
  bindings/fingerprints.cpp bindings/interpreter.cpp bindings/layout.cpp
  bindings/memory.cpp bindings/module.cpp bindings/names.cpp bindings/session.cpp)
target_compile_options(nanobind-static PRIVATE -w)
target_compile_definitions(python PRIVATE RESHARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(python PRIVATE reshard::reshard reshard_tcp)
set_target_properties(python PROPERTIES OUTPUT_NAME _core)

if(SKBUILD)
  # The wheel carries the program, and those libraries that not every system has.
  set_target_properties(python PROPERTIES INSTALL_RPATH $ORIGIN/lib)
  set_target_properties(reshard PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
  install(TARGETS python DESTINATION reshard COMPONENT wheel)
  install(TARGETS reshard DESTINATION reshard/bin COMPONENT wheel)
  install(FILES _reshard_program.py DESTINATION . COMPONENT wheel)
  foreach(library IN ITEMS fmt::fmt hwy::hwy ${YAML_CPP_LIBRARIES})
    get_target_property(type ${library} TYPE)
    if(type STREQUAL SHARED_LIBRARY)
      install(FILES $<TARGET_FILE:${library}> RENAME $<TARGET_SONAME_FILE_NAME:${library}>
        DESTINATION reshard/lib COMPONENT wheel)
    endif()
  endforeach()
  file(REAL_PATH ${LIBDEFLATE_LIBRARY} libdeflate)
  if(NOT libdeflate MATCHES "[.]a$")
    install(FILES ${libdeflate} RENAME libdeflate.so.0 DESTINATION reshard/lib COMPONENT wheel)
  endif()
else()
  # Beside its sources, so that the tests find the package in this folder.
  set_target_properties(python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/reshard)
endif()
