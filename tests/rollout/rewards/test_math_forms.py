import re

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from rollstream.rollout.rewards.maths import Math

# reference | replies that are right | replies that are wrong, or - for none.
# [[x]] stands for \boxed{x}.
TABLE = r"""
2.5e21 | [[2.5 \times 10^{21}]] ; [[25\cdot10^{20}]] ; [[2.5E+21]] | [[2.5e20]] ; [[2.5]]
1e-4 | [[0.0001]] ; [[10^{-4}]] ; [[10^-4]] ; [[\frac{1}{10000}]] | [[0]] ; [[e-4]] ; [[1e-5]]
2500 | [[2.5e3]] ; It is 2.5e3. ; #### 2.5e3 ; So 2.5 x 10^3 in all ; [[2.5×10³]] | It is 2.5e4
6.022e23 | [[602200000000000000000000]] ; It is $6.022 \times 10^{23}$ | [[6.02e23]]
2.4 \times 10^{-18} | [[24e-19]] ; [[2.4×10⁻¹⁸]] | [[7.7 \times 10^{-29}]] ; [[0]] ; [[2.5e-18]]
1.6e-19 | [[1.6 \times 10^{-19} \text{ C}]] ; The answer is 1.6e-19 J. | [[1.6 \times 10^{-18}]]
0.0000004 | [[4e-7]] ; [[x = 4e-7]] | [[0.0000001]] ; [[x = 0.0000001]] ; [[-4e-7]]
0 | [[0.0]] | [[10^{-30}]] ; [[0.0000001]] ; [[e^{-100}]]
\frac{1}{3^{70}} | [[3^{-70}]] | [[\frac{1}{3^{60}}]]
\sqrt{2} \cdot 10^{-30} | [[\frac{\sqrt{8}}{2 \cdot 10^{30}}]] | [[\sqrt{3} \cdot 10^{-30}]]
2^{1000} | [[4^{500}]] | [[2^{1000} + 1]]
10^{21} | [[1e21]] ; It is 10²¹ | [[1000000000000000000001]] ; [[1.0000001e21]]
1/3 | [[0.333333]] ; [[0.33333333]] | [[0.33]]
\frac{1}{3000000} | [[3.333333e-7]] | [[3.3e-7]]
(1e-9, 2e-9) | [[(10^{-9}, 0.000000002)]] | [[(2e-9, 1e-9)]] ; [[(0, 0)]]
x = 1e-9 | [[10^{-9}]] | [[x = 2e-9]]
x + y = 2 | [[2 = x + y]] ; [[x + y - 2 = 0]] | [[x + y = 3]]
2e-1 | [[0.2]] ; [[2e - 1]] | [[2]]
1500 | [[3/2 \times 10^3]] | [[3/2 \times 10^2]]
17 | So [[17]]. I put it in [[]] as asked. ; [[17]] is in \boxed as asked | [[17]] or [[
17 | [[\textbf{(C) } 17]] ; [[\text{(C)}\ 17]] ; [[C) 17]] ; \fbox{17} | [[\textbf{(C) } 18]]
7 | So it is $\boxed 7$. ; \boxed 7 after 3 steps ; [[seven]] | $\boxed 71$
Adding them gives $\boxed 7$. | [[7]] | [[8]]
C | [[\textbf{(C) } 17]] ; [[(C)]] ; [[\text{C}]] ; [[(c)]] ; [[C. Paris]] | [[\textbf{(B) } 17]]
C | The answer is (C). ; Answer: **C** ; The correct option is C, as 2 > 1. ; C) 17 | [[(A) or (C)]]
C | #### C ; The answer is $\text{C}$. Option A is wrong. | The answer is C or D. ; [[C, D]]
A | The answer is A. ; The answer is A because 3 is odd | The answer is A number
E | [[E]] ; The answer is (E). | [[D]]
\textbf{(C) } 17 | [[C]] ; [[17]] ; [[(C) 17]] | [[(B) 17]] ; [[(C) 18]]
A: 18 | A: 18 | A: 17
45 | [[45°]] ; [[45^\circ]] ; [[45^{\circ}\text{C}]] ; [[45 \text{ degrees}]] ; It is 45°. | [[46°]]
20000 | [[20\,000]] ; [[20{,}000]] ; [[20 000]] ; [[20,\!000]] ; #### 20 000 | [[20\,001]] ; [[0]]
5 | [[5\,\mathrm{m/s^2}]] ; [[5 \text{ cm}^2]] ; [[5 kg]] ; [[5cm]] ; [[5\%]] | [[5x]] ; [[5m]]
5 \text{ cm} | [[5]] ; [[5 centimeters]] | [[5 \text{ km}]] ; [[5 \text{ cm}^2]]
5m | [[m \cdot 5]] ; [[5 m]] | [[5]] ; [[5h]]
3000000 | [[3 \text{ million}]] | [[3 \text{ billion}]]
Amy | [[Amy]] ; [[\text{amy}]] ; The answer is Amy. ; Amy | [[May]] ; [[\text{May}]] ; Not Amy
\text{no solution} | [[\text{No solution}]] ; [[no solution]] | [[\text{solution no}]]
listen | [[\textbf{Listen}]] | [[silent]]
1+2n | [[1 + 2 n]] ; [[2n+1]] | [[3]]
12.5\% | [[12.5]] ; [[0.125]] ; [[12.50\%]] | [[1250\%]]
25 | [[25\,\Omega]] ; [[25 \mu\text{m}]] ; [[25 °C]] | [[25\pi]]
B | Thus, option (B) is correct. | The answer is B. No wait, the answer is C.
Yes | Yes, it is. ; [[\text{yes}]] | No, it is not.
\frac{\sqrt{2}}{2} | [[½ √2]] | [[½]]
3e8 | [[3{\times}10^{8}]] ; [[3\text{e}8]] ; [[\approx 3 \times 10^8]] | [[3{\times}10^{7}]]
0.0000001 | [[0.00001\%]] | [[0.00002\%]]
A | [[\text{A: Paris}]] ; Answer: [A] | [[\textbf{B}: 12]] ; Answer: [B]
B | [[\textbf{B}: 12]] | Answer: [B] or [C]
St. Louis | [[\text{St. Louis}]] | [[\text{Louis St.}]]
Amy, Bob | [[\text{Amy, Bob}]] ; [[Bob, Amy]] | [[May, Bob]]
xy, xz | [[zx, yx]] | [[xy, yz]]
H2O | [[\text{H2O}]] | [[CO2]]
4:30 \text{ p.m.} | [[4:30 PM]] ; [[4:30]] | [[4:30 \text{ a.m.}]] ; [[2:15\text{ p.m.}]]
4:00 \text{ p.m.} | [[04:00 pm]] | [[5:00 pm]]
12 | [[12^{\text{th}}]] ; [[12th]] | [[13th]]
5 \text{ mW} | [[5 mW]] ; [[5]] | [[5 \text{ MW}]] ; [[5 \text{ W}]]
5 \text{ m/s} | The answer is 5 m/s. | [[5 \text{ km/s}]] ; The answer is 5 km/h.
2mv | [[2vm]] | [[2]]
1500000 | The answer is 1.5 million. | The answer is 1.5 billion.
xy | [[yx]] ; [[x \cdot y]] | [[xz]]
2x+1 | The answer is 2x + 1. | The answer is 2x - 1.
$7$;$12$ | [[7;12]] ; [[7, 12]] | [[12]] ; [[7]]
$7$;$12$ | [[7]], [[12]] ; [[(7, 12)]] | [[12;7]] ; [[7;12;3]]
$7$;$12$ | First, a = [[7]]. Then b = [[12]]. ; [[7 \text{ and } 12]] | [[7]] or [[12]] ; [[7;13]]
$7$;$12$ | The answers are 7 and 12. ; 答案：7；12 | The answer is 12. ; 12
$7$;$12$ | #### 7;12 ; 7;12 | #### 12
$7$;$12$ | [[7;\ 12]] ; [[7,\quad 12]] ; [[a=7, b=12]] | [[5]], [[7]], [[12]] ; [[7]]. Wait, [[12]]
1; $\frac{8}{9}$. | [[1; \dfrac89]] | [[\frac{8}{9}]]
1; $\frac{8}{9}$. | 故答案为：$1$；$\frac{8}{9}$． | [[1; \frac{9}{8}]]
$(0,1)$；$[2, 3]$ | [[(0,1);[2,3]]] ; [[(0,1), [2,3]]] | [[ [2,3]]] ; [[(0,1);(2,3)]]
$x=1$; $y=2$ | [[y=2, x=1]] ; [[1, 2]] | [[x=2, y=1]] ; [[y=2]]
$7$, $12$ | [[7, 12]] ; [[12, 7]] | [[12]] ; [[7]]
$7$ and $12$ | [[7, 12]] | [[12]]
$2$ 或 $-3$ | [[-3, 2]] ; [[2 \text{ 或 } -3]] ; 答案是2或-3。 | [[-3]] ; [[2]] ; 答案是-3。
3 | The answer is 3 and no other. | The answer is 2 or 3. ; #### 3 or 2 ; <answer>1, 2, 3</answer>
7;12 | Thus we get $7; 12$. ; So the values are 7 and 12. | Thus we get $12$.
AD | So the true statements are A and D. | So the true statements are A, B and D.
(\frac{1}{2} i, 3) | [[(0.5i, 3)]] | [[(3, 0.5i)]]
1;200 | [[1, 200]] | [[1200]] ; [[1,200]]
$\frac{\pi}{4}$ （答案不唯一, 如 $\frac{5\pi}{4}$） | [[\frac{\pi}{4}]] | [[\frac{\pi}{3}]]
AD | [[A, D]] ; [[AD]] ; [[\text{A and D}]] | [[A]] ; [[D]]
AD | [[(A)(D)]] ; [[D, A]] | [[ABD]] ; [[A or D]]
AD | [[A]] and [[D]] ; The answers are (A) and (D). ; 故选：AD。 | The answer is A. ; 故选：ABD。
A D | [[AD]] ; 答案是A、D ; 正确选项为A和D。 ; Answer: A, D | [[D]] ; 答案是A或D ; Answer: A, C, D
A,D | [[AD]] ; [[\textbf{A},\ \textbf{D}]] ; [[x=2]] Answer: AD | [[AC]] ; [[A, B, C, D]]
A | [[A]] | [[AD]] ; [[A, D]] ; 故选AD ; The answers are A and D. ; Answer: A, B, C, D
①③ | [[①, ③]] ; [[\textcircled{1}\textcircled{3}]] | [[①]] ; [[①②③]]
B | The answer is (B) -7 ; The answer is (B) $-\frac{1}{2}$ ; Answer: B) -7 | The answer is (A) -7
B | The answer is (B) +7. ; The answer is B. -7 ; [[\textbf{(B)}\ -7]] | The answer is B - 7
B | The answer is **(B) −7**. ; (B) -7 ; The answer is (B) -x | The answer is (B) -7 or (C) 7
B | The answer is (B): -7 | The answer is (B) - (C)
B | The answer is (B) (-1, 2) | Answer: (B) 1, (C) 2
(b) | The answer is (b). ; [[b]] ; [[(B)]] | The answer is (a) -7
(b) | The answer is (b) -7 ; [[(b) -7]] | The answer is (a) -7
C | [[p \ll mc]] So **Answer: C** ; [[17]], so the answer is (C) 17. | [[17]] ; [[17]] Answer: B
C | The answer is (C) $[[17]]$ ; [[17]] 故选C。 ; [[x]] Option C is correct. | [[B]] Answer: C
C | [[C]] Answer: B | [[17]] Answer: C or D ; Answer: C. No, that fails, and I get [[17]]
C | [[\mathrm{(C)}\ 17]] ; [[\textbf {(C)}~17]] ; [[{\rm (C)}\,17]] | [[\mathrm{(D) \ } 17]]
C | [[\textbf{(C) }\frac{1}{2}]] ; [[\text{\textbf{(C)} 17}]] ; [[\mathbf{C}]] | [[\textbf{(B)}\ C]]
C | 答案是C。 ; 故选：C． ; 所以答案为（C） | 答案是B。
C | 【答案】C ; 因此，选C ; 正确答案是 **C** | 不选C
C | 答案是选项C，因为B不成立。 ; 答案：C. 17 | 答案是C或D
C | 应选C项 ; 答案是 $C$ | 答案是C。不对，是D。
12 | 答案是12。 ; 答：小明有12个苹果。 ; 所以x的值为12 | 答案是13，不是12。
12 | 答案为１２，共3步。 ; [[12\text{个}]] | 答案是13，不是12。
12 | 因此选择3人，共有12种。 ; 最终答案：$12$ ; 答案是12厘米 | 答案是112 ; 答案是-12 ; 答案是12.5
\frac{1}{2} | 故答案为：$\frac{1}{2}$． ; 答案是1/2。 ; 答案为\frac{1}{2}。 | 答案为$\frac{1}{3}$
5 \text{ cm} | [[5\text{厘米}]] | [[5\text{千米}]]
True | Yes ; [[\text{Yes}]] ; The answer is yes. | No ; [[False]]
True | Yes, it has 2 roots. ; [[true]] | [[1]]
True | So the statement is **true**. ; [[\text{Yes, it is}]] | Yes or no ; Yes, no
True | 答案：正确 | Not true
False | No. ; [[\text{No}]] | Yes ; No. Wait, yes.
False | Answer: False ; 不是，它发散。 | No idea. ; [[0]]
No | [[\text{False}]] | [[\text{True}]] ; [[\text{None}]]
\textbf{(073) } | [[73]] ; [[073]] ; [[\mathbf{073}]] | [[37]]
\frac{3}{4} | [[{3 \over 4}]] ; [[3\over4]] | [[4 \over 3]]
\frac{3}{4} | [[\tfrac34]] ; [[\displaystyle\frac{3}{4}]] | [[4 \over 3]]
\frac{3}{4} | [[\mathbf{\frac{3}{4} }]] ; [[\textbf{(D) }\dfrac{3}{4}]] | [[\mathbf{3}]]
\frac{3}{4} | [[\frac{3}{4}.]] | [[\mathbf{3}]]
$x \leqslant 2$ | [[x \le 2]] ; [[x ≤ 2]] ; [[2 \geq x]] | [[x < 2]] ; [[x \geqslant 2]]
$1-5 \mathrm{i}$ | [[1 - 5i]] ; [[-5i + 1]] | [[1 + 5i]] ; [[-4]]
$y=\frac{1}{\mathrm{e}} x$ | [[y = \frac{x}{e}]] | [[y = ex]] ; [[y = x]]
$40 \sqrt{2} \pi$. | [[40\sqrt2\pi]] ; [[40√2π]] | [[40\sqrt{2}]]
-6 . | [[-6]] | [[6]]
1. 96 | [[1.96]] | [[96]]
$\left\{x \mid x>1\right\}$ | [[\{x|x > 1\}]] | [[\{x|x > 2\}]]
$(-\infty, 0) \cup(1,+\infty)$ | [[(-∞,0)∪(1,+∞)]] | [[(1, +\infty)]]
\frac{1}{3} | [[0.\overline{3}]] | [[0.\overline{30}]] ; [[0.3]]
\textdollar 1,\!000 | [[1000]] | [[1]]
5 | The answer is 5, not 7. ; It is 5, not 7. | The answer is not 5 ; The answer isn't 5.
5 | The answer is not 7. It is 5. ; The answer isn't 7 but 5 ; [[5]], not [[7]] | It is 7, not 5.
5 | The answer is 5, since x is not more than 5. | 2 + 3 = 5. But the answer is not 5.
5 | x cannot be [[5]] ; It is not 5 at first, but the answer is 5. | The answer is **not** $5$.
5 | - | The answer cannot be 5.
5 | 5 is the answer. ; She needs at least 5 buses. | 5 is not the answer. ; 5 is wrong.
5 | The answer is probably 5. | I don't think the answer is 5. ; The answer is definitely not five.
5 | The answer is 7. Wait, no, it is 5. | The answer is 5. Wait, no, it is 7.
5 | The answer is 5. Actually, that was easy. | -
5 | - | The answer is 5. No, that's wrong. ; 答案不是5。 ; x ≠ 5
5 | - | So x != 5
5 | The answer is 5. No, 6 does not work. | The answer is 5. No, 5 does not work.
5 | It is 5. Wait, 6 is too large. ; [[5]]. No, 4 fails. | The answer is 5. No, 5.0 fails.
6 | - | The answer is 5. No, 6 does not work.
5 | The answer is 5. Actually, 2 methods give this. | The answer is 5. Actually, 2 is right.
5 | So 5. Actually, all 3 checks agree. | The answer is 5. Actually, 2 methods give 7.
5 | - | The answer is 5. Actually, 2 methods do not give this. ; It is 5. No, 6 works.
2 | - | The answer is 5. Actually, 2 methods give this.
5 | - | The answer is 5. No, 6 does not work. Actually, it is 7.
5 | The answer is 5 or 5.0 ; It takes 300 minutes, or 5 hours. | It is 4 or 5. ; Either 4 or 5
5 | - | The answer is 5 or maybe 6. ; The answer is 5 (or 6). ; It is 4 cats or 5 cats
5 | Of 4 or 6 ways, we keep 5. ; Between 1 and 9 there are 5. | It is between 4 and 5.
5 | - | The answer is between 5 and 6.
5 | - | The answer is 5 to 6.
5 | - | It is $4$ or $5$.
5 | - | It is four or five.
5 | There are 5. ; The answer is 5, and it took 3 steps. | The answer is greater than 5.
5 | - | The answer is at least 5. ; It is less than 5. ; The answer is anything but 5
5 | - | The answer is > 5
5 | [[5]] or, in words, five ; [[5]] or [[5.0]] | The answer is not [[5]]. ; [[5]] is wrong.
5 | - | [[4]] or maybe [[5]]
5 | - | [[5]] or 6
5 | - | [[\text{not } 5]]
5 | - | [[x \neq 5]]
5 | - | [[\neq 5]]
5 | - | [[>5]]
5 | #### 5 apples | #### not 5 ; #### 5 or maybe 6 ; #### 5 apples or 6 apples
5 | - | <answer>not 5</answer>
5 | - | [[5 \text{ or } 6]]
5 | - | [[\text{at least } 5]]
5 | - | [[5 \text{ or more}]]
5 | So we get 5. Is that clear? | The answer is 5 or more. ; It is neither 4 nor 5.
5 | - | The answer is 5 apples and 4 pears. ; The answer is 5, 6 or 7. ; The answer is 4/5
5 | - | I am not sure whether it is 5 ; The answer is 4, or perhaps 5
B | The answer is not A. The answer is B. | The answer is not B. ; The answer is not (B).
B | - | I don't think the answer is B.
B | - | The answer is B or maybe C.
B | - | The answer is B, or possibly (C).
B | - | Option B is not correct. ; The answer is not [[B]]
Yes | Yes, it is. | The answer is not yes. ; Yes, or maybe no. ; Maybe yes, maybe no
\frac{1}{2} | It is $\frac{1}{2}$, not $\frac{1}{3}$. ; It is 0.5 or 1/2. | It is not $\frac{1}{2}$.
\frac{1}{2} | So [[\frac{1}{2}]] or 50% | It is not 1/2 ; The answer is not \frac{1}{2}
\frac{1}{2} | - | It is $\frac{1}{3}$ or $\frac{1}{2}$.
3 apples and 4 pears | 3 apples and 4 pears ; [[3, 4]] | 4 ; [[4]] ; [[3]] ; 9 apples and 4 pears
3 apples and 4 pears | The answer is 4 pears and 3 apples. | 3 pears and 4 apples ; [[4, 3]]
3 apples and 4 pears | [[3 \text{ apples and } 4 \text{ pears}]] | -
3 apples and 4 pears | So she has 3 apples and 4 pears. | 3 apples or 4 pears
3 apples and 4 pears | #### 3 apples and 4 pears | 3 apples, 4 pears and 5 figs
3 apples and 4 pears | [[3]] apples and [[4]] pears | It is not 3 apples and 4 pears.
3 apples and 4 pears | - | [[3]] pears and [[4]] apples
The width is 3 and the length is 4. | [[3, 4]] ; The length is 4 and the width is 3. | [[4]]
The width is 3 and the length is 4. | - | The length is 3 and the width is 4.
3 apples, 4 pears | [[3, 4]] | [[4]]
\boxed{3 \text{ apples and } 4 \text{ pears}} | [[3, 4]] | [[4]] ; [[3]]
2 hours 30 minutes | 2 hours and 30 minutes ; [[2 \text{ hours } 30 \text{ minutes}]] | [[30]]
2 hours 30 minutes | - | [[2]] ; 3 hours 30 minutes ; 2 days 30 minutes
The roots are 2 and 3. | [[3, 2]] ; The roots are 2 and 3. | [[3]] ; [[2]]
It is either $2$ or $-3$. | [[-3, 2]] | [[-3]]
The sum of 3 and 4 is 7. | [[7]] | [[3, 4]] ; [[4]]
After 3 days, he has 12 apples. | [[12]] | [[3]]
twenty-five | [[25]] ; twenty five ; The answer is Twenty-Five. | [[15]] ; [[20]] ; five
twenty-five | [[\text{twenty-five}]] | twenty-six ; [[\text{five-twenty}]]
25 | twenty-five ; [[twenty-five]] | twenty ; one hundred twenty-five ; minus twenty-five
25 | 5 times 5, so the answer is twenty-five. ; There are twenty-five cats. | twenty-five thousand
5 | five | twenty-five ; [[twenty-five]] ; five sixths ; five and a half
1 | one ; The answer is one. | No one knows.
2105 | two thousand one hundred and five | two thousand and five
A, C | [[A, C]] ; The answer is A and C. ; C, A ; AC ; A, C | [[A]] ; [[C]] ; A, B, C
A, C | - | The answer is A or C. ; The answer is not A, C. ; The answer is not A and C.
C | C | A, C ; The answer is A, C. ; [[A, C]] ; The answer is C, A.
H_2O | H_2O ; [[H_2O]] ; [[\text{H}_2\text{O}]] | [[H_2O_2]] ; [[HO_2]] ; [[2]] ; [[H_2]] ; [[H_2S]]
H_2O | [[\mathrm{H_{2}O}]] ; The answer is H₂O. ; [[H2O]] ; [[\ce{H2O}]] | It is not H_2O.
H_2O | It is $H_2O$. ; It is H_2O. | -
CO_2 | The answer is CO_2. ; [[\text{CO}_2]] | [[Co_2]] ; [[CO]] ; [[NO_2]] ; 2
H2O | [[H_2O]] ; H2O | [[H2O2]] ; [[2]] ; [[HO2]]
less than 5 | The answer is less than 5. ; [[\text{less than 5}]] | 5 ; [[5]] ; less than 6
5 | [[5]]. It cannot be less than 5. ; [[5]]. We show that the answer is at least 5. | So x > 5.
5 | The answer is 5 cats, not 5 dogs. | 2 + 3 = 5. The answer is more than 5. ; It can't be 5.
5 | - | It might be 5, or it might be 6.
5 | [[5]]. The answer is not 5.5 | The answer is [[5]]. No, the answer is not 5.
5 | It is not 4, so it is 5. ; 3 is wrong, and we get 5 | The answer isn’t 5 ; The answer is NOT 5
5 | - | Answer: not 5 ; The answer is no longer 5.
5 | He does not have 3 cats. He has 5. ; Step 5 is wrong. The answer is 5. | The answer is 5? No.
5 | - | The answer is unlikely to be 5. ; It could be 3, 4 or 5. ; The answer is either 5 or 6.
5 | - | The answer is one of 5, 6, 7 ; The answer is different from 5.
\frac{1}{3} | So [[\frac{1}{3}]] or 0.33. | [[\frac{1}{2}]] or perhaps [[\frac{1}{3}]]
\frac{1}{3} | So $[[\frac{1}{3}]]$, or about 33%. | -
3, 4, 5 | The answer is 3, 4 or 5. ; [[3]], [[4]] or [[5]] | The answer is 4 or 5.
x \neq 5 | The answer is x ≠ 5. ; So x ≠ 5 | 5
B | So [[B]] is incorrect. ; The answer is B, not C. | The answer is C, not B.
B | - | B is not the answer.
B | The answer is B and I am sure ; The answer is B, and I'm sure. | The answer is B and I.
A | The answer is A and I am sure ; [[A]]. It is not A's fault. | The answer is A or I think C.
5 | [[5]]. If the answer is not 5, the sum is odd. | [[5]]. Wait, it is not 5.
5 | [[5]]. The answer is not 5 + 1 = 6. | [[5]]. Since that is odd, the answer is not 5.
5 | - | I get 5. Since that is odd, it is not 5.
0 | The limit is [[0]]. We could divide by x since it is never 0. | -
3 | [[3]]. For n = 2 the result is not 3. ; [[3]]. It is not 3 for other n. | -
\frac{1}{2} | I'm not sure it is 1/2. Let me verify. [[\frac{1}{2}]] | -
1000 | I'm not sure it's 1,000. Yes, the answer is 1000. | I get 1000. I'm not sure it's 1,000.
5 | The answer is [[5]] and 2 is extraneous. | The answer is 5 and 2 is also one.
3.14 | The answer is 3.14 to 2 decimal places. ; Answer: 3.14 (to 2 d.p.) | The answer is 3.14 to 4.
5 | So [[5]] (or 300 minutes). ; The answer is $5, or 500 cents. | The answer is 5 or 6 minutes.
24 | The answer is [[24]], or 2 dozen. | The answer is 24, or maybe 25 minutes.
4 | Answer: at least 4 buses ; She needs no more than 4 buses. | She needs more than 4 buses.
12 | The total is 12. Is there any other case? No. | I get 12, which is wrong.
12 | The answer is 12. Some would say 13, which is wrong. | -
48 | So 48 or 24? The first: \fbox{48} ; So 48 or 24? The first. ####48 | -
Dividing by 11, we get h = 8 | [[8]] | [[11]]
5 | x = -3 or [[5]] ; So $x = -3$ or $[[5]]$. ; 4 or [[5]] | [[4]] or 6 or [[5]] ; [[-3]] or 5
5 | x = [[5]] or -3, which is impossible. ; [[5]] or -3 (rejected) | [[3]] or [[5]] ; 3 or 5
5 | [[5]] or 300 minutes ; The answer is $5 or 500 cents. | [[5]] or 6 minutes ; It is 4 or 5!
5 | [[5]] or 101 in binary ; [[5]] or 2 + 3 | [[5]] or 5.5 ; [[5]] or 1/2 ; It is 3 or 5 or 5.0
5 | - | [[5]] or 5.0 or 6 ; It is 4 or 5 million ; The answer is 5 or 6 percent ; [[5]] or 500
24 | [[24]] or 4! ; The answer is 24 or 4!. ; 4! or 24 ; [[4!]] or 24 | [[24]] or 5! ; [[23]] or 4!
24 | [[24]] or [[4!]] ; [[24]] or 2^3*3 ; [[24]] or 4 x 6 ; [[24]] or 2 dozen | [[24]] or 4 x 7
25\% | 25%, or 1 in 4 ; Answer: 25%, or 1 in 4. ; [[25\%]] or 1 out of 4 | 25%, or 1 in 5
0.25 | 0.25 or 25% ; 25% or 0.25 ; 1 in 4, or 25% ; 25%, or 1 in 4 | 0.25 or 35% ; 0.35 or 25%
0.25 | [[0.25 \text{ or } 25\%]] ; #### 0.25 or 25% ; 1/4 or 0.25 or 25% | 1/4 or 0.25 or 0.5
0.25 | It is 0.25 (or 25 percent). ; [[\frac14]] or [[25\%]] | [[0.25 \text{ or } 0.5]]
4 | - | 25%, or 1 in 4
25 | [[25]] or 1/4 ; [[25]]% or 0.25 ; [[25]] or 5² ; [[25]] or 5 squared | [[25]] or 26%
\frac{1}{3} | 1/3 or 0.333 ; 0.333 or 1/3 ; The answer is 1/3 or 33.3%. | 1/3 or 0.4 ; 1/3 or 0.343
\frac{1}{3} | 1/3 or 0.333 or 33% ; $\frac13$ or $0.33$ | 1/3 or -0.333 ; [[0.33]] or 1/3 ; 0.333
\frac{2}{3} | 2/3 or 0.666 ; 2/3 or about 0.67 ; [[2:3]] or 2 to 3 | 2/3 or 0.68 ; 2/3 or 3/4
0.5 | - | 0.5 or 0.55 ; 0.5 or 0.6 ; 0.4 or 0.5
1.5, 1.55 | [[1.5]] or [[1.55]] | [[1.5]]
1.5 | 1.5 or 1 1/2 ; 3/2 or 1½ ; [[1.5]] or 1 and a half | 1.5 or 2 1/2
\sqrt{2} | The answer is $\sqrt{2}$ or 1.414. | It is $\sqrt{2}$ or 1.732. ; [[\sqrt2]] or 3
3000000 | 3,000,000 or 3 million ; [[3000000]] or 3 x 10^6 | 3,000,000 or 4 million
45 | [[45^\circ]] or $\frac{\pi}{4}$ | [[45^\circ]] or $60^\circ$
B | B and A is wrong ; The answer is B and A is wrong. ; Answer: (B), (C) is not | A or B ; B and A
B | The answer is B, and A, C and D are wrong. ; [[B]] or 17 | Answer: A and B is wrong.
B | - | The answer is B and A is also right. ; Answer: B and C are wrong.
AD | The answer is A and D, and B is wrong. | Answer: A and D is wrong.
B | Answer: **B** and **A** is wrong ; The answer is B, not A or C. | Answer: B and C is my choice
B | The answer is B and C has no root. ; The answer is B or 17. | Answer: B and C is true as well
5 | The answer is 5 (not 3 or 4). ; The answer is 5 and 12 students remain. | It is not 4 or 5.
5 | [[5]] or -3, but x must be positive. | It is 4 or 5 dozen ; It is 4 or 5 degrees ; $2\pi$ or 5
1500 | It is 1.5 thousand, or 1500. ; #### 1500 or 1.5k ; 1500 or 15 hundred | 1500 or 1.6k
8 | [[8]] or 2**3 ; It is √64, or 8. ; 8 or 2 cubed ; 8 or 80e-1 | 8 or 2**4 ; 8 or 3 cubed
5 | The answer is 5 (not 3). ; The answer is 5 and not 3. ; Answer: 5 - not 3 | Answer: 3 (not 5)
5 | - | The answer is 5 (or 10/2) or 7.
2x+2 | The answer is $2x+2$ or 2(x+1). | The answer is $2x+2$ or 2(x+2).
2\pi | The answer is $2\pi$ or 360°. | The answer is $2\pi$ or $3\pi$.
2 | 2 | H_2O ; The answer is H_2O. ; It is H2O ; [[H_2O]] ; The answer is CO_2.
"""
CASES = [
    (reference, re.sub(r"\]\](?!\])", "}", reply).replace("[[", r"\boxed{"), reward)
    for reference, *columns in (line.split(" | ") for line in TABLE.strip().splitlines())
    for reward, replies in zip((1, 0), columns, strict=True)
    for reply in replies.split(" ; ")
    if reply != "-"
]


@pytest.mark.parametrize(("reference", "reply", "reward"), CASES)
def test_math_grades_each_way_of_writing_an_answer(reference, reply, reward):
    assert Math()(completion=reply, answer=reference, prompt="q", truncated=False) == reward


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ([2, 7], ["[2, 7]", "(2,7)", "2, 7", r"\left[2.0, \frac{14}{2}\right]"], ["[7, 2]", "7"]),
        ([2, 7], [r"\begin{pmatrix} 2 \\ 7 \end{pmatrix}", "x = (2, 7)"], ["[2, 7, 7]", "27"]),
        ([0.5, -1, 1e-9], ["[1/2, -1, 10^{-9}]"], ["[0.5, -1, 0]", "[0.5, -1]"]),
        ([1, 1, 2], ["1, 1, 2"], ["1, 2", "1, 2, 2"]),
        (["2", "2"], ["(2, 2)"], ["2"]),
        ([[1, 2], [3, 4]], ["[[1, 2], [3, 4]]", r"\begin{bmatrix}1&2\\3&4\end{bmatrix}"], ["1, 2"]),
        ([[1, 2], [3, 4]], ["(1, 2), (3, 4)"], ["[[1, 3], [2, 4]]", "[1, 2, 3, 4]"]),
        ([7], ["7", "[7]"], ["7, 8"]),
        (["A", "D"], ["AD", "A, D", "D, A"], ["A", "ABD"]),
        (["B", "A", "C"], ["B, A, C", "BAC"], ["A, B, C"]),
        ([True, False], ["[True, False]", r"\text{yes}, \text{no}"], ["[False, True]"]),
        (["1/2", "0.5"], [r"\frac12"], ["2"]),
        (True, [r"\text{Yes}"], [r"\text{No}"]),
        (False, [r"\text{No}"], [r"\text{Yes}"]),
    ],
)
def test_math_needs_every_item_of_a_list(answer, right, wrong):
    for frame in (r"So it is $\boxed{%s}$.", "The answer is $%s$."):
        scores = {each: Math()(frame % each, answer, "q", False) for each in right + wrong}
        assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0), frame


def test_options_keep_their_order_where_the_question_asks_for_one():
    assert Math()(r"\boxed{C, B, A}", "ABC", "Which of these hold?", False) == 1
    assert Math()(r"\boxed{C, B, A}", "ABC", "Order them by size.", False) == 0


@seed(0)
@settings(max_examples=100, deadline=None, database=None)
@given(
    st.lists(st.integers(-99, 99), min_size=2, max_size=4),
    st.sampled_from(["; ", ";", ", ", "，", " and "]),
    st.sampled_from([r"\boxed{%s}", r"\boxed{[%s]}", "The answer is %s.", "故答案为：%s。"]),
    st.booleans(),
)
def test_only_all_parts_in_their_order_are_right(parts, separator, frame, is_list):
    answer = parts if is_list else ";".join(f"${part}$" for part in parts)
    for said in (parts, parts[1:], parts[:-1], parts[::-1], [*parts, 5], [100, *parts[1:]]):
        reply = frame % separator.join(map(str, said))
        assert Math()(reply, answer, "q", False) == (said == parts), reply


@pytest.mark.parametrize("frame", ['{"answer": "%s"}', "**Final Answer**\n\n%s"])
def test_a_letter_counts_in_json_and_under_a_heading(frame):
    scores = [Math()(frame % said, "B", "q", False) for said in ("B", "A", "B or C")]
    assert scores == [1, 0, 0]
