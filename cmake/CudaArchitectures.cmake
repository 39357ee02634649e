# Sets `result` to the GPUs to compile for, in the form of CMAKE_CUDA_ARCHITECTURES. `known` lists those that nvcc can
# compile for, and `present` those of this machine, both as numbers such as 90.
#
# Every build runs on Ampere, Ada and Hopper, and through PTX on any later GPU, so it can be copied to another machine.
# It also has native code for this machine's GPUs, or for Blackwell if the machine has none.
function(fsdp_choose_cuda_architectures result known present)
  set(wanted ${present})
  if(NOT wanted)
    set(wanted 100 120)
  endif()
  set(chosen 80-real 90)
  foreach(architecture IN LISTS wanted)
    # Code for sm_80 is native to every sm_8x.
    if(architecture IN_LIST known AND NOT architecture MATCHES "^(8.|90)$")
      list(APPEND chosen ${architecture}-real)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES chosen)
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

# Asks nvcc and the driver, and sets `result` as above.
function(fsdp_detect_cuda_architectures result nvcc)
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE present RESULT_VARIABLE status ERROR_QUIET TIMEOUT 60)
  if(NOT status EQUAL 0)
    set(present "")
  endif()
  string(REPLACE "." "" present "${present}")
  string(REGEX MATCHALL "[0-9]+" present "${present}")
  list(REMOVE_DUPLICATES present)
  foreach(architecture IN LISTS present)
    if(architecture IN_LIST known)
      continue()
    elseif(architecture GREATER 90)
      message(WARNING "This CUDA toolkit is older than this machine's GPU (sm_${architecture}), so the driver will "
        "compile the kernels when they first run. For native code, install a newer toolkit.")
    else()
      message(WARNING "This CUDA toolkit cannot compile for this machine's GPU (sm_${architecture}).")
    endif()
  endforeach()
  fsdp_choose_cuda_architectures(chosen "${known}" "${present}")
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()
