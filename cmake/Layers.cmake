# reshard_layer(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...])
#
# Makes the current folder a static library. Its headers are included by their path from the root, but
# through a link in a folder of their own, so only targets that depend on the layer can find them.
function(reshard_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "SOURCES;PUBLIC;PRIVATE")
  set(target reshard_${name})
  add_library(${target} STATIC ${layer_SOURCES})

  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  set(view ${PROJECT_BINARY_DIR}/layers/${name})
  get_filename_component(parent ${view}/${folder} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${view}/${folder} SYMBOLIC)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${view}>)

  # Only what lies under include/ is installed, and so public.
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/include)
    target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
    install(DIRECTORY include/ TYPE INCLUDE)
  endif()

  target_compile_features(${target} PUBLIC cxx_std_20)
  target_link_libraries(${target} PUBLIC ${layer_PUBLIC} PRIVATE ${layer_PRIVATE})
  set_target_properties(${target} PROPERTIES EXPORT_NAME _${name})
  install(TARGETS ${target} EXPORT reshard INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endfunction()
