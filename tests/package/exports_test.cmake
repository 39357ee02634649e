# cmake -DSCRIPT=exports.cmake -DWORK=scratch -P exports_test.cmake
cmake_minimum_required(VERSION 3.25)

file(WRITE ${WORK}/sample/sample.h [=[
// commented(out);
namespace fsdp {
namespace detail {
class Private;
}
namespace nn {
class [[nodiscard]] Scope : public Base {
  void member(int values[2]);
};
Variable operator*(const Variable& x, float factor);
}  // namespace nn
std::function<bool(int)> by_size(int64_t numel = largest(),
                                 int other = least());
}  // namespace fsdp
]=])
execute_process(COMMAND ${CMAKE_COMMAND} -DHEADERS=${WORK}/sample -DOUTPUT=${WORK}/sample.map -P ${SCRIPT}
  COMMAND_ERROR_IS_FATAL ANY)
file(READ ${WORK}/sample.map script)
string(REGEX REPLACE "[ \n;]+" " " found "${script}")
string(JOIN " " expected "{ global: fsdp_*" _ZN4fsdp2nn5Scope* _ZNK4fsdp2nn5Scope* _ZT?N4fsdp2nn5Scope*
  "_ZN4fsdp2nn[a-z]?E*" _ZN4fsdp7by_size* "local: * } ")
if(NOT found STREQUAL expected)
  message(FATAL_ERROR "Expected\n  ${expected}\nand found\n  ${found}")
endif()
