# reshard_layer(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...])
#
# Makes the current folder a static library, with those of its subfolders that are not layers themselves. Its headers
# are included by their path from the root, but through links in a folder of their own, so only targets that depend on
# the layer can find them.
function(reshard_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "SOURCES;PUBLIC;PRIVATE")
  set(target reshard_${name})
  add_library(${target} STATIC ${layer_SOURCES})

  set(view ${PROJECT_BINARY_DIR}/layers/${name})
  file(REMOVE_RECURSE ${view})
  # Sources too, since Highway includes some of them again.
  file(GLOB files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.h *.cpp */*.h */*.cpp)
  foreach(file IN LISTS files)
    cmake_path(GET file PARENT_PATH folder)
    set(origin ${PROJECT_SOURCE_DIR}/${folder})
    if(origin STREQUAL CMAKE_CURRENT_SOURCE_DIR OR NOT EXISTS ${origin}/CMakeLists.txt)
      file(MAKE_DIRECTORY ${view}/${folder})
      file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${file} ${view}/${file} SYMBOLIC)
    endif()
  endforeach()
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
