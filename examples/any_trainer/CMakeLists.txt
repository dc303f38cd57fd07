cmake_minimum_required(VERSION 3.22)
project(any_trainer LANGUAGES CXX)

find_package(reshard 0.1 REQUIRED)

add_executable(any_trainer main.cpp)
target_link_libraries(any_trainer PRIVATE reshard::reshard)
