# cmake -DHEADERS=folder -DOUTPUT=file -P exports.cmake
#
# Writes the linker's version script for libfsdp.so, which exports the C interface and the classes and functions that
# the installed headers declare. All else stays local, so it cannot clash with a program's own symbols.
#
# The headers follow clang-format, so whatever is declared in a namespace starts in the first column.
cmake_minimum_required(VERSION 3.25)

# Sets `result` to the names as a symbol spells them: fsdp;nn;Linear becomes 4fsdp2nn6Linear.
function(mangle names result)
  set(mangled "")
  foreach(name IN LISTS names)
    string(LENGTH ${name} length)
    string(APPEND mangled ${length}${name})
  endforeach()
  set(${result} "${mangled}" PARENT_SCOPE)
endfunction()

# Appends to the caller's `patterns`.
function(read_header path)
  file(READ ${path} text)
  string(REGEX REPLACE "[][;\\]" " " text "${text}")  # These have a meaning in CMake's lists.
  # clang-format closes a namespace with a comment, unless it has just one line.
  string(REGEX REPLACE "(\nnamespace [a-z_:]+ {\n[^\n]*\n})\n" "\\1  // namespace\n" text "${text}")
  string(REGEX MATCHALL "\n[^ \n#/][^\n]*" lines "${text}")
  set(namespaces "")
  foreach(line IN LISTS lines)
    if(line MATCHES "^\nnamespace ([a-z_:]+) {")
      list(APPEND namespaces ${CMAKE_MATCH_1})
    elseif(line MATCHES "^\n} +// namespace")
      list(POP_BACK namespaces)
    elseif(namespaces)
      string(REPLACE "::" ";" scope "${namespaces}")
      mangle("${scope}" prefix)
      if(line MATCHES "^\n(class|struct) +(nodiscard +)?([A-Za-z0-9_]+) .*[{:]")
        # These are a class's members, its const members, and its vtable and type information.
        mangle(${CMAKE_MATCH_3} name)
        list(APPEND patterns "_ZN${prefix}${name}*" "_ZNK${prefix}${name}*" "_ZT?N${prefix}${name}*")
      elseif(line MATCHES "operator[^ (]+\\(")
        list(APPEND patterns "_ZN${prefix}[a-z]?E*")  # Each operator has a code of two letters.
      elseif(line MATCHES "[ \n]([a-z][a-z0-9_]*)\\(")
        mangle(${CMAKE_MATCH_1} name)
        list(APPEND patterns "_ZN${prefix}${name}*")
      endif()
    endif()
  endforeach()
  if(namespaces)
    message(FATAL_ERROR "The namespace ${namespaces} has no end in ${path}. Run clang-format on the file")
  endif()
  set(patterns "${patterns}" PARENT_SCOPE)
endfunction()

set(patterns "fsdp_*")
file(GLOB_RECURSE headers ${HEADERS}/*.h)
foreach(header IN LISTS headers)
  read_header(${header})
endforeach()
list(REMOVE_DUPLICATES patterns)
list(JOIN patterns ";\n    " globals)
file(WRITE ${OUTPUT} "{\n  global:\n    ${globals};\n  local: *;\n};\n")
