set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(CLI11 REQUIRED)
find_package(tomlplusplus REQUIRED)
find_package(hwy REQUIRED)
find_package(ZLIB REQUIRED)

# Imports a library by its header and file name.
function(fsdp_find_library target header library package)
  find_path(FSDP_${library}_INCLUDE_DIR ${header})
  find_library(FSDP_${library}_LIBRARY ${library})
  if(NOT FSDP_${library}_INCLUDE_DIR OR NOT FSDP_${library}_LIBRARY)
    message(FATAL_ERROR "${header} or lib${library} is missing. Install ${package}, or run scripts/demo, which does.")
  endif()
  add_library(${target} UNKNOWN IMPORTED)
  set_target_properties(${target} PROPERTIES
    IMPORTED_LOCATION ${FSDP_${library}_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${FSDP_${library}_INCLUDE_DIR})
endfunction()

# Debian's CMake package for oneDNN demands OpenCL's headers, which the CPU engine does not need.
fsdp_find_library(fsdp::dnnl dnnl.h dnnl libdnnl-dev)
fsdp_find_library(fsdp::exif libexif/exif-data.h exif libexif-dev)
fsdp_find_library(fsdp::pcre2 pcre2.h pcre2-8 libpcre2-dev)
fsdp_find_library(fsdp::stb stb/stb_image.h stb libstb-dev)
fsdp_find_library(fsdp::utf8proc utf8proc.h utf8proc libutf8proc-dev)
fsdp_find_library(fsdp::webp webp/decode.h webp libwebp-dev)
fsdp_find_library(fsdp::webp_demux webp/demux.h webpdemux libwebp-dev)
fsdp_find_library(fsdp::xxhash xxhash.h xxhash libxxhash-dev)

find_file(FSDP_DLPACK_HEADER dlpack/dlpack.h)
if(NOT FSDP_DLPACK_HEADER)
  message(FATAL_ERROR "dlpack/dlpack.h is missing. Install libdlpack-dev, or run scripts/demo, which does.")
endif()
