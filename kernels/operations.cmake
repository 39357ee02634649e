# An operation is a folder here that has a calls.h. docs/extending.md says what its other files are.
file(GLOB FSDP_OPERATIONS CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_LIST_DIR} ${CMAKE_CURRENT_LIST_DIR}/*/calls.h)
list(TRANSFORM FSDP_OPERATIONS REPLACE /calls.h "")

# Sets `result` to the files in the operations' folders that match any of the patterns.
function(fsdp_operation_files result)
  set(files "")
  foreach(operation IN LISTS FSDP_OPERATIONS)
    list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/kernels/${operation}/ OUTPUT_VARIABLE patterns)
    file(GLOB found CONFIGURE_DEPENDS ${patterns})
    list(APPEND files ${found})
  endforeach()
  set(${result} ${files} PARENT_SCOPE)
endfunction()

set(FSDP_GENERATED_INCLUDE_DIR ${PROJECT_BINARY_DIR}/kernels)

# Writes generated/FILE, which declares `functions` and an array of their addresses. `header` defines their `type`.
function(fsdp_list_functions file header namespace type array functions)
  list(JOIN functions ", " functions)
  configure_file(${PROJECT_SOURCE_DIR}/kernels/function_list.h.in ${FSDP_GENERATED_INCLUDE_DIR}/generated/${file} @ONLY)
endfunction()
