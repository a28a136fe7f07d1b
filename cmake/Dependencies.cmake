# Headers come from the build-requirement wheels of the active Python, or else from CMAKE_PREFIX_PATH or the system.
if(HOCKET_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
    OUTPUT_VARIABLE python_path
    COMMAND_ERROR_IS_FATAL ANY)
endif()

find_path(HOCKET_FMT_INCLUDE fmt/format.h HINTS ${python_path} PATH_SUFFIXES cmeel.prefix/include REQUIRED)
find_path(HOCKET_CUDA_INCLUDE cuda.h HINTS ${python_path} PATHS /usr/local/cuda/include PATH_SUFFIXES nvidia/cu13/include
          REQUIRED)

# fmt's out-of-line functions are compiled once, so that the library has nothing to load at run time.
file(CONFIGURE OUTPUT fmt.cpp CONTENT "#include <fmt/format-inl.h>
template auto fmt::detail::dragonbox::to_decimal(float) noexcept -> decimal_fp<float>;
template auto fmt::detail::dragonbox::to_decimal(double) noexcept -> decimal_fp<double>;
template auto fmt::locale_ref::get<std::locale>() const -> std::locale;
template auto fmt::detail::thousands_sep_impl(fmt::locale_ref) -> thousands_sep_result<char>;
template auto fmt::detail::decimal_point_impl(fmt::locale_ref) -> char;
")
add_library(hocket_fmt STATIC ${PROJECT_BINARY_DIR}/fmt.cpp)
target_include_directories(hocket_fmt SYSTEM PUBLIC ${HOCKET_FMT_INCLUDE})
set_target_properties(hocket_fmt PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # it is not ours to lint
