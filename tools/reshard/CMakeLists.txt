# The plan's page is kept as ordinary files, and joined into one string here.
file(READ page/page.css style)
file(READ page/page.js script)
file(READ page/page.html page)
string(CONFIGURE "${page}" page @ONLY)
configure_file(page/template.cpp.in page_template.cpp @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/page.css page/page.html page/page.js)

add_executable(reshard
  page/page.cpp ${CMAKE_CURRENT_BINARY_DIR}/page_template.cpp
  convert.cpp doctor.cpp inspect.cpp interruption.cpp links.cpp main.cpp names.cpp plan.cpp terminal.cpp
  verify.cpp words.cpp
  bench/baseline.cpp bench/bench.cpp bench/generated.cpp bench/harness.cpp bench/rank_buffers.cpp bench/sync.cpp)
target_include_directories(reshard PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(reshard PRIVATE RESHARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(reshard PRIVATE reshard_offline reshard_nccl CLI11::CLI11)  # `doctor` probes the transports.
if(TARGET reshard::mpi)
  target_sources(reshard PRIVATE bench/job_mpi.cpp)
  target_link_libraries(reshard PRIVATE reshard::mpi)
else()
  target_sources(reshard PRIVATE bench/job_no_mpi.cpp)
endif()
set_target_properties(reshard PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS reshard)
