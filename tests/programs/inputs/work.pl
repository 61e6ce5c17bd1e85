# Hashes, references, regular expressions, formats, objects and errors.
use strict;
my %count;
$count{lc $_}++ for "The quick brown fox jumps over the lazy dog" =~ /(\w+)/g;
printf "%-6s %d\n", $_, $count{$_} for sort { $count{$b} <=> $count{$a} or $a cmp $b } keys %count;
(my $text = "2024-02-29 \x{263a}") =~ s/(?<year>\d{4})-(\d\d)/$2.$+{year}/;
$text =~ tr/0-4/a-e/;
utf8::encode($text);
print join("|", $text, unpack("nA2", pack("nA2", 258, "ok")), reverse map { $_**2 } grep { $_ % 2 } 1 .. 9), "\n";

package Counter { sub new { bless { n => 0 }, shift } sub add { $_[0]{n} += $_[1]; $_[0] } sub DESTROY { print "gone\n" } }
print Counter->new->add(2)->add(3.5)->{n}, "\n";
eval { die { code => 7 } };
print $@->{code}, eval("1 +") // " no value", "\n";
open my $file, "<", $0 or die;
my @lines = <$file>;
print scalar(@lines), " ", substr(ucfirst $lines[1], 0, 3), "\n";
