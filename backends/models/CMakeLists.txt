file(GLOB_RECURSE paths CONFIGURE_DEPENDS families/*.json version1/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${paths})
set(files "")
foreach(path IN LISTS paths)
  file(READ ${path} text)
  string(REGEX MATCH "([^/]+)/([^/]+)\\.json$" _ ${path})
  string(APPEND files "{\"${CMAKE_MATCH_2}\", \"${CMAKE_MATCH_1}\", R\"json(${text})json\"},\n")
endforeach()
configure_file(built_in_files.cpp.in built_in_files.cpp @ONLY)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS hub/newer.json hub/transformers.json)
file(READ hub/newer.json newer_hub_data)
file(READ hub/transformers.json hub_data)
configure_file(hub/built_in_data.cpp.in built_in_hub_data.cpp @ONLY)

reshard_layer(models
  SOURCES architecture.cpp config.cpp config_check.cpp engine_config.cpp family.cpp fusions.cpp megatron_table.cpp
          model.cpp usual_sizes.cpp version1/migration.cpp
          language/definition.cpp language/expression.cpp language/functions.cpp language/scope.cpp language/value.cpp
          language/walk.cpp ${CMAKE_CURRENT_BINARY_DIR}/built_in_files.cpp
          hub/data.cpp hub/evidence.cpp hub/hub_form.cpp hub/name_pattern.cpp hub/stacks.cpp
          hub/steps.cpp hub/traits.cpp ${CMAKE_CURRENT_BINARY_DIR}/built_in_hub_data.cpp
  PUBLIC reshard_interface)

# Under AddressSanitizer, GCC 12 warns falsely about the inside of <regex>.
if(RESHARD_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(config.cpp PROPERTIES COMPILE_OPTIONS -Wno-maybe-uninitialized)
endif()
