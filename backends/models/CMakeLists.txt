file(READ families.json families)
configure_file(built_in_families.cpp.in built_in_families.cpp @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS families.json)

reshard_layer(models
  SOURCES config.cpp families.cpp model.cpp usual_sizes.cpp
          ${CMAKE_CURRENT_BINARY_DIR}/built_in_families.cpp
  PUBLIC reshard_interface)

# Under AddressSanitizer, GCC 12 warns falsely about the inside of <regex>.
if(RESHARD_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(config.cpp PROPERTIES COMPILE_OPTIONS -Wno-maybe-uninitialized)
endif()
