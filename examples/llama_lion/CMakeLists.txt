cmake_minimum_required(VERSION 3.25)
project(llama_lion LANGUAGES CXX)

find_package(fsdp REQUIRED)

add_executable(llama_lion main.cpp)
target_link_libraries(llama_lion PRIVATE fsdp::fsdp)
