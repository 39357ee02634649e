cmake_minimum_required(VERSION 3.25)
project(libtorch_cnn LANGUAGES C CXX)

find_package(fsdp REQUIRED)
find_package(Torch REQUIRED)
# A LibTorch from conda needs the newer libstdc++ beside it, which the linker does not look at.
add_link_options(LINKER:--allow-shlib-undefined)

add_executable(libtorch_cnn main.cpp)
target_compile_definitions(libtorch_cnn PRIVATE SHARDED)
target_link_libraries(libtorch_cnn PRIVATE fsdp::torch torch)

add_executable(libtorch_cnn_unsharded main.cpp)
target_compile_features(libtorch_cnn_unsharded PRIVATE cxx_std_20)
target_link_libraries(libtorch_cnn_unsharded PRIVATE torch)
