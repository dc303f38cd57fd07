reshard_layer(models SOURCES config.cpp families.cpp model.cpp outline.cpp PUBLIC reshard_interface)

# Under AddressSanitizer, GCC 12 warns falsely about the inside of <regex>.
if(RESHARD_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(config.cpp PROPERTIES COMPILE_OPTIONS -Wno-maybe-uninitialized)
endif()
