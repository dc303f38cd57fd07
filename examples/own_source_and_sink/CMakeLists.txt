cmake_minimum_required(VERSION 3.22)
project(own_source_and_sink LANGUAGES CXX)

find_package(reshard 0.1 REQUIRED)

add_executable(own_source_and_sink main.cpp)
target_link_libraries(own_source_and_sink PRIVATE reshard::reshard)
