set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_program(FSDP_CCACHE ccache)
if(FSDP_CCACHE AND PROJECT_IS_TOP_LEVEL AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${FSDP_CCACHE})
endif()

# The settings that every target of this project shares. None reaches a target that links it.
function(fsdp_configure target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  # Without contraction, a product is fused only where the source says so, and a loop's tail rounds like its body.
  set(options -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off -fno-semantic-interposition)
  list(APPEND options -Werror=switch)  # A switch that misses a new dtype must not compile.
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)  # In a project that has chosen none.
    list(APPEND options -O3 -DNDEBUG)
  endif()
  if(FSDP_WERROR)
    list(APPEND options -Werror)
  endif()
  if(FSDP_SANITIZE)
    list(APPEND options -fsanitize=${FSDP_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    target_link_options(${target} PUBLIC -fsanitize=${FSDP_SANITIZE})
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${options}>")
endfunction()

# Compiles a target's files several at a time, unless CMAKE_UNITY_BUILD is set. Most of a file's time goes to headers.
# The files after EXCEPT are compiled singly. GCC insists on that if a class has a member of a type private to the file.
function(fsdp_compile_in_batches target files)
  cmake_parse_arguments(PARSE_ARGV 2 ARG "" "" EXCEPT)
  set_property(SOURCE ${ARG_EXCEPT} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${files})
    # A batch names its files by their full paths, which would keep ccache from serving one clone from another's.
    target_compile_options(${target} PRIVATE -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
  endif()
endfunction()

# fsdp_add_layer(NAME source...) makes the library fsdp::NAME.
function(fsdp_add_layer name)
  add_library(fsdp_${name} STATIC ${ARGN})
  add_library(fsdp::${name} ALIAS fsdp_${name})
  fsdp_configure(fsdp_${name})
  fsdp_compile_in_batches(fsdp_${name} 16)
  target_link_libraries(fsdp_${name} PRIVATE fmt::fmt)
  set_property(GLOBAL APPEND PROPERTY FSDP_LIBRARIES fsdp_${name})
endfunction()

# A shared object exports what the version script lists, and depends on no library that it does not use.
function(fsdp_export_only target script)
  target_link_options(${target} PRIVATE LINKER:--as-needed LINKER:--version-script=${script})
  if(NOT FSDP_SANITIZE)
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
  endif()
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${script})
endfunction()

# The build tree has the layout of a prefix. In a prefix that moves, a module finds its libraries where they were at
# build time, beside itself, or through LD_LIBRARY_PATH.
function(fsdp_install_module target component)
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/fsdp INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
  if(FSDP_INSTALL)
    install(TARGETS ${target} LIBRARY DESTINATION lib/fsdp COMPONENT ${component})
  endif()
endfunction()
