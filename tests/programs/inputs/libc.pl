# Makes Perl call much of libc and libm: mathematics, time, locales, names, folders, and the loader.
use POSIX ();
for my $name (qw(acos acosh asin asinh atan atanh cbrt ceil cosh erf erfc expm1 floor ilogb j0 j1 lgamma log10 log1p
    log2 logb lrint lround nearbyint rint round sinh tan tanh tgamma trunc y0 y1)) {
    printf "%s %.12g\n", $name, POSIX->can($name)->($_) for 0.3, 1.7, 40;
}
for my $name (qw(copysign fdim fmax fmin fmod hypot ldexp nextafter remainder scalbn)) {
    printf "%s %a\n", $name, POSIX->can($name)->(7.5, 2);
}
print join(" ", sin(1e22), cos(2), exp(3), log(4), atan2(5, 6), 7**0.8, POSIX::frexp(9), POSIX::modf(1.5)), "\n";
print POSIX::strftime("%c %Z %U\n", localtime 1e9), POSIX::mktime(0, 0, 0, 1, 1, 100), POSIX::ctime(0);
print join(" ", POSIX::strtod("1.25e3x"), POSIX::strtol("0x1f", 16), POSIX::strcoll("a", "B"), POSIX::strerror(2)), "\n";
print POSIX::setlocale(POSIX::LC_ALL(), ""), POSIX::mblen("a"), POSIX::localeconv()->{decimal_point}, "\n";
print join(" ", (getpwnam "root")[2], scalar getgrgid(0), POSIX::sysconf(POSIX::_SC_PAGESIZE())), "\n";
opendir my $folder, "/usr/share/common-licenses" or die;
print scalar(my @names = readdir $folder), " ", -d $folder, "\n";
local $SIG{USR1} = sub { print "signal\n" };
kill USR1 => $$;
eval { die "unwound\n" };
print $@;
