cmake_minimum_required(VERSION 3.25)
project(sharding_tour LANGUAGES CXX)

find_package(fsdp REQUIRED)

add_executable(sharding_tour main.cpp)
target_compile_definitions(sharding_tour PRIVATE SHARDED)
target_link_libraries(sharding_tour PRIVATE fsdp::fsdp)

add_executable(sharding_tour_unsharded main.cpp)
target_link_libraries(sharding_tour_unsharded PRIVATE fsdp::fsdp)
