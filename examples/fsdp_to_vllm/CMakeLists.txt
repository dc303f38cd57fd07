cmake_minimum_required(VERSION 3.22)
project(fsdp_to_vllm LANGUAGES CXX)

find_package(reshard 0.1 REQUIRED COMPONENTS mpi)

add_executable(fsdp_to_vllm main.cpp)
target_link_libraries(fsdp_to_vllm PRIVATE reshard::reshard reshard::mpi)
