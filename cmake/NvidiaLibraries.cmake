# Finds the libraries of NVIDIA's that the CUDA back end needs besides the CUDA runtime. Each is looked for under its
# own root if one is given, then in the toolkit and the system, and last in NVIDIA's Python wheels.
#
# Sets FSDP_<NAME>_INCLUDE_DIR and FSDP_<NAME>_LIBRARY for CUBLASLT, NCCL, CUDNN and NVRTC, and
# FSDP_CUDNN_FRONTEND_INCLUDE_DIR. FSDP_MISSING_WHEELS lists, as pip takes them, the wheels of those that it missed.
set(FSDP_WHEEL_DIRS "" CACHE STRING "Folders that pip has installed NVIDIA's wheels in, besides those of python3")
option(FSDP_SYSTEM_NVIDIA_LIBRARIES "Look for NVIDIA's libraries in the system's folders before the wheels" ON)
set(FSDP_MISSING_WHEELS "" CACHE INTERNAL "")

# Sets `result` to the folders that wheels may be installed in.
function(fsdp_list_wheel_dirs result)
  execute_process(COMMAND python3 -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
    OUTPUT_VARIABLE python_dirs ERROR_QUIET)
  set(${result} ${FSDP_WHEEL_DIRS} ${python_dirs} PARENT_SCOPE)
endfunction()

# Drops the results of an earlier search if its root has changed since, or one of its files has gone.
function(fsdp_forget_stale_search name root header)
  set(library ${FSDP_${name}_LIBRARY})
  set(include_dir ${FSDP_${name}_INCLUDE_DIR})
  if((root AND NOT root STREQUAL "${FSDP_${name}_LAST_ROOT}")
      OR (library AND NOT EXISTS "${library}") OR (include_dir AND NOT EXISTS "${include_dir}/${header}"))
    unset(FSDP_${name}_LIBRARY CACHE)
    unset(FSDP_${name}_INCLUDE_DIR CACHE)
  endif()
  if(root)
    set(FSDP_${name}_LAST_ROOT "${root}" CACHE INTERNAL "")
  endif()
endfunction()

# `wheel` is a requirement, such as nvidia-nccl-cu13==2.28.9, and `folder` is its folder under nvidia/. Any version of
# that wheel is accepted. Its name tells which CUDA it is for, which the names of NCCL's and cuDNN's files do not.
function(fsdp_find_nvidia_library name header soname wheel folder)
  set(root "${${name}_ROOT}")
  set(include_dir FSDP_${name}_INCLUDE_DIR)
  set(library FSDP_${name}_LIBRARY)
  fsdp_forget_stale_search(${name} "${root}" ${header})
  if(FSDP_SYSTEM_NVIDIA_LIBRARIES)
    cmake_path(GET CUDA_cublasLt_LIBRARY PARENT_PATH elsewhere)  # NVIDIA's HPC SDK keeps cuBLAS outside the toolkit.
  else()
    set(elsewhere NO_DEFAULT_PATH)
  endif()
  find_path(${include_dir} ${header} PATH_SUFFIXES include HINTS ${root} ${CUDAToolkit_INCLUDE_DIRS} ${elsewhere})
  find_library(${library} ${soname} PATH_SUFFIXES lib lib64 HINTS ${root} ${CUDAToolkit_LIBRARY_DIR} ${elsewhere})
  if(${include_dir} AND ${library})
    return()
  endif()

  # A header and its library must be of one version, so a wheel replaces both.
  string(REGEX REPLACE "==.*" "" distribution ${wheel})
  string(REPLACE - _ distribution ${distribution})
  foreach(site IN LISTS wheel_dirs)
    file(GLOB installed "${site}/${distribution}-*.dist-info")
    foreach(prefix "${site}/nvidia/${folder}" "${site}/nvidia/cu${CUDAToolkit_VERSION_MAJOR}")
      if(installed AND EXISTS "${prefix}/include/${header}" AND EXISTS "${prefix}/lib/${soname}")
        set_property(CACHE ${include_dir} PROPERTY VALUE "${prefix}/include")
        set_property(CACHE ${library} PROPERTY VALUE "${prefix}/lib/${soname}")
        return()
      endif()
    endforeach()
  endforeach()
  set_property(CACHE ${include_dir} PROPERTY VALUE ${include_dir}-NOTFOUND)
  set_property(CACHE ${library} PROPERTY VALUE ${library}-NOTFOUND)
  set_property(CACHE FSDP_MISSING_WHEELS APPEND PROPERTY VALUE ${wheel})
endfunction()

# A validator for find_path. Other packages bring versions of cudnn-frontend that are too old to compile with.
function(fsdp_accept_cudnn_frontend accepted include_dir)
  set(minor "")
  if(EXISTS "${include_dir}/cudnn_frontend_version.h")
    file(STRINGS "${include_dir}/cudnn_frontend_version.h" minor REGEX "define CUDNN_FRONTEND_MINOR_VERSION")
  endif()
  if(NOT minor MATCHES "([0-9]+)$" OR CMAKE_MATCH_1 LESS 18)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

# cudnn-frontend is only headers, which cuDNN does not install. Its wheel puts them in include/, beside nvidia/.
function(fsdp_find_cudnn_frontend wheel)
  set(root ${CUDNN_FRONTEND_ROOT} $ENV{CUDNN_FRONTEND_ROOT})
  fsdp_forget_stale_search(CUDNN_FRONTEND "${root}" cudnn_frontend.h)
  find_path(FSDP_CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h VALIDATOR fsdp_accept_cudnn_frontend
    HINTS ${root} ${CUDAToolkit_INCLUDE_DIRS} PATHS ${wheel_dirs} PATH_SUFFIXES include)
  if(NOT FSDP_CUDNN_FRONTEND_INCLUDE_DIR)
    set_property(CACHE FSDP_MISSING_WHEELS APPEND PROPERTY VALUE ${wheel})
  endif()
endfunction()

# Makes a module load these libraries from where they were found, once installed too. CMake would leave out a folder
# inside the checkout, such as a virtual environment's, and one that LIBRARY_PATH names.
function(fsdp_link_nvidia_libraries target)
  set(folders ${CUDAToolkit_LIBRARY_DIR})
  foreach(library IN LISTS ARGN)
    cmake_path(GET library PARENT_PATH folder)
    cmake_path(GET library FILENAME soname)
    if(folder MATCHES "^(/usr)?/lib(64)?(/${CMAKE_LIBRARY_ARCHITECTURE})?$" OR folder IN_LIST folders)
      continue()
    elseif(EXISTS ${CUDAToolkit_LIBRARY_DIR}/${soname})  # The toolkit's own copy must not hide the chosen one.
      list(PREPEND folders ${folder})
    else()  # A wheel's copy of the CUDA runtime must not hide the toolkit's.
      list(APPEND folders ${folder})
    endif()
  endforeach()
  target_link_libraries(${target} PRIVATE ${ARGN})
  set_property(TARGET ${target} APPEND PROPERTY BUILD_RPATH ${folders})
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${folders})
endfunction()

block()
  fsdp_list_wheel_dirs(wheel_dirs)
  set(major ${CUDAToolkit_VERSION_MAJOR})
  # The wheels of the toolkit's own parts follow its version, and only up to CUDA 12 do their names have a suffix.
  set(like_toolkit "==${major}.${CUDAToolkit_VERSION_MINOR}.*")
  if(major EQUAL 12)
    string(PREPEND like_toolkit -cu12)
  endif()
  fsdp_find_nvidia_library(CUBLASLT cublasLt.h libcublasLt.so.${major} nvidia-cublas${like_toolkit} cublas)
  fsdp_find_nvidia_library(NVRTC nvrtc.h libnvrtc.so.${major} nvidia-cuda-nvrtc${like_toolkit} cuda_nvrtc)
  fsdp_find_nvidia_library(NCCL nccl.h libnccl.so.2 nvidia-nccl-cu${major}==2.28.9 nccl)
  fsdp_find_nvidia_library(CUDNN cudnn_graph.h libcudnn.so.9 nvidia-cudnn-cu${major}==9.19.0.56 cudnn)
  fsdp_find_cudnn_frontend(nvidia-cudnn-frontend==1.35.1)
endblock()

# The remedy that messages give for a library that was not found.
list(JOIN FSDP_MISSING_WHEELS "' '" FSDP_WHEELS_REMEDY)
set(FSDP_WHEELS_REMEDY
  "run pip install --no-deps --target DIR '${FSDP_WHEELS_REMEDY}', and configure with -DFSDP_WHEEL_DIRS=DIR")
