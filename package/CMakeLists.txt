# What other projects see: libfsdp.so, the adapter's source, and the ways to find and ship them.

# The library has the whole of each layer. It loads oneDNN and libcurl as modules, and leaves logging to its users.
get_property(layers GLOBAL PROPERTY FSDP_LIBRARIES)
list(REMOVE_ITEM layers fsdp_onednn)
list(TRANSFORM layers REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)

set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/*.h)
add_custom_command(OUTPUT ${exports} DEPENDS exports.cmake ${headers} VERBATIM
  COMMAND ${CMAKE_COMMAND} -DHEADERS=${PROJECT_SOURCE_DIR}/include -DOUTPUT=${exports}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/exports.cmake)

add_library(fsdp SHARED ${PROJECT_SOURCE_DIR}/kernels/cpu/onednn_loader.cpp ${objects} ${exports})
add_library(fsdp::fsdp ALIAS fsdp)
fsdp_configure(fsdp)
fsdp_export_only(fsdp ${exports})
target_link_libraries(fsdp PRIVATE ${layers} fmt::fmt)
target_include_directories(fsdp INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>
  $<INSTALL_INTERFACE:include>)
target_link_libraries(fsdp INTERFACE $<BUILD_INTERFACE:MPI::MPI_CXX>)
target_compile_features(fsdp INTERFACE cxx_std_20)
set_target_properties(fsdp PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 0
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
add_dependencies(fsdp fsdp_onednn_module fsdp_download)
if(FSDP_WITH_CUDA AND NOT PROJECT_IS_TOP_LEVEL)
  add_dependencies(fsdp fsdp_cuda)
endif()
if(TARGET fsdp_arrow AND NOT PROJECT_IS_TOP_LEVEL)
  add_dependencies(fsdp fsdp_arrow)
endif()

add_library(fsdp_torch INTERFACE)
add_library(fsdp::torch ALIAS fsdp_torch)
target_sources(fsdp_torch INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/bindings/torch/torch.cpp> $<INSTALL_INTERFACE:share/fsdp/torch.cpp>)
target_link_libraries(fsdp_torch INTERFACE fsdp)
set_target_properties(fsdp_torch PROPERTIES EXPORT_NAME torch)

if(NOT FSDP_INSTALL)
  return()
endif()

# The folders are fixed, since the library and the command find their modules by them.
install(TARGETS fsdp fsdp_torch EXPORT fsdp-targets LIBRARY DESTINATION lib)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ ${PROJECT_BINARY_DIR}/include/ DESTINATION include)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/bindings/torch/ DESTINATION share/fsdp)
install(FILES ${PROJECT_SOURCE_DIR}/README.md DESTINATION share/doc/fsdp)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs ${PROJECT_SOURCE_DIR}/examples DESTINATION share/doc/fsdp
  PATTERN .clang-tidy EXCLUDE PATTERN build EXCLUDE)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(fsdp-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(fsdp.pc.in fsdp.pc @ONLY)
install(EXPORT fsdp-targets NAMESPACE fsdp:: DESTINATION lib/cmake/fsdp)
install(FILES fsdp-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/fsdp-config-version.cmake DESTINATION lib/cmake/fsdp)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/fsdp.pc DESTINATION lib/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB TGZ)
  set(CPACK_PACKAGE_CONTACT "The fsdp.cpp maintainers" CACHE STRING "The Maintainer field of the .deb")
  set(CPACK_PACKAGE_FILE_NAME fsdp-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_STRIP_FILES ON)
  # The CUDA and Arrow modules each have a .deb, which leaves it to the user where their libraries come from.
  set(CPACK_DEB_COMPONENT_INSTALL ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION science)
  set(CPACK_DEBIAN_CORE_PACKAGE_NAME fsdp)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS "ca-certificates, libopenmpi-dev, openmpi-bin")
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_CUDA_PACKAGE_NAME fsdp-cuda)
  set(CPACK_DEBIAN_CUDA_PACKAGE_SHLIBDEPS OFF)
  set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "fsdp (= ${PROJECT_VERSION})")
  set(CPACK_DEBIAN_ARROW_PACKAGE_NAME fsdp-arrow)
  set(CPACK_DEBIAN_ARROW_PACKAGE_SHLIBDEPS OFF)
  set(CPACK_DEBIAN_ARROW_PACKAGE_DEPENDS "fsdp (= ${PROJECT_VERSION})")
  include(CPack)
endif()
