# Makes the target fsdp::arrow if Apache Arrow is found, with its Parquet library: in FSDP_PYARROW_DIR if that is given,
# or else as a CMake package.
set(FSDP_PYARROW_DIR "" CACHE PATH "The folder of an installed pyarrow, for Apache Arrow's headers and libraries")

if(FSDP_PYARROW_DIR)
  file(GLOB fsdp_arrow_libraries ${FSDP_PYARROW_DIR}/libparquet.so.* ${FSDP_PYARROW_DIR}/libarrow.so.*)
  if(NOT fsdp_arrow_libraries OR NOT EXISTS ${FSDP_PYARROW_DIR}/include/parquet/arrow/reader.h)
    message(FATAL_ERROR "${FSDP_PYARROW_DIR} lacks the libraries or the headers that pyarrow's wheel has. "
      "Run scripts/add-arrow, or configure with -DFSDP_PYARROW_DIR= to go without Parquet and Arrow.")
  endif()
  add_library(fsdp::arrow INTERFACE IMPORTED)
  target_include_directories(fsdp::arrow INTERFACE ${FSDP_PYARROW_DIR}/include)
  target_link_libraries(fsdp::arrow INTERFACE ${fsdp_arrow_libraries})
  return()
endif()

# The PATH is left out, since the Arrow of an active conda environment may need a newer C++ library than the system's.
find_package(Parquet QUIET CONFIG NO_SYSTEM_ENVIRONMENT_PATH)
if(TARGET Parquet::parquet_shared AND Parquet_VERSION VERSION_GREATER_EQUAL 21)
  add_library(fsdp::arrow INTERFACE IMPORTED)
  target_link_libraries(fsdp::arrow INTERFACE Parquet::parquet_shared Arrow::arrow_shared)
else()
  message(STATUS "Parquet and Arrow files will not be read, as Apache Arrow is missing. scripts/add-arrow adds it")
endif()
